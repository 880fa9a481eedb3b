"""What `occamnets train` and `occamnets pretrain` do, on Accelerate."""

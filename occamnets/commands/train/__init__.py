"""`occamnets train`: its options, and its three ways to fit."""

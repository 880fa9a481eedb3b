"""Learning with a biased committee (Kim et al., 2022), on a frozen backbone's features."""

"""What the other folders share: the results of probes, and ways to look into functions."""

"""What the guarantee rests on besides clipping: plan, keys, noise, sampling and accounting."""

"""The gate and the output projection that follow an attention."""

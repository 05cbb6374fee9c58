"""transformers' MLA layers in absorbed form, for `generate` and for `patch`."""

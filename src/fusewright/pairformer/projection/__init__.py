"""A norm, and the projections of its result: an attention's bias, and any of q, k, v and the gate."""

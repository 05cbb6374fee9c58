"""`add_rms` and a narrow projection of its result, such as a router's."""

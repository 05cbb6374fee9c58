"""All that lies between a gated delta net's projections in a decode step, in one launch."""

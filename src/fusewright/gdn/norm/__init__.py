"""The gated RMSNorm after the gated delta rule."""

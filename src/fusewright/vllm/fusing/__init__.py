"""One kernel of ours in place of several of vLLM's, by giving some of a model's modules another `forward`.

Ours also start while the kernel before them ends (PDL), which those of `torch.compile` do not.
"""

"""Our attention function and mask function for transformers. Importing this package registers them."""

from functools import partial

from transformers import AttentionInterface, AttentionMaskInterface

from fusewright.models.patching.attention import stock
from fusewright.models.patching.attention.functions import attend, make_mask

for _name in stock.NAMES:
    AttentionInterface.register(stock.PREFIX + _name, partial(attend, _name))
    AttentionMaskInterface.register(stock.PREFIX + _name, partial(make_mask, _name))

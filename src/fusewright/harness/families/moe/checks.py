"""What `fusewright check moe` and `fusewright compile moe` run."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import torch

from fusewright.formats.affine import BITS, GROUP_SIZES
from fusewright.harness.cases import CheckCase, Trial, backends_on
from fusewright.harness.families.moe.trials import MXFP4, Embedding, Format, Layer, Product, Router
from fusewright.harness.inputs import Inputs
from fusewright.moe.gemm.reference import ACTIVATIONS
from fusewright.moe.route.reference import Rule
from fusewright.runtime.target import Target

FP16, FP32 = torch.float16, torch.float32
FORMATS = [*itertools.starmap(Format, itertools.product(BITS, GROUP_SIZES)), MXFP4]
ROUTERS = {
    "qwen3": Router(128, Rule(8)),
    "qwen3-next": Router(512, Rule(10)),
    "granite": Router(32, Rule(8, "top_k_softmax"), FP32),
    "deepseek-v2": Router(160, Rule(6, "softmax", False, 8, 3, "max", 16.0), FP32),
    "deepseek-v3": Router(256, Rule(8, "sigmoid", True, 8, 4, "top_2", 2.5), FP32, biased=True),
}


def named(name: str, build: Callable[[Inputs], Trial]) -> CheckCase:
    """A name begins with the operator's, after any "config/"."""
    tuned = isinstance(build, Product | Layer) and build.dtype != FP32
    return CheckCase(name, "moe." + name.removeprefix("config/").split("/")[0], build, tuned)


CHECKS = [
    named("linear/4-bit/1-token", Product(tokens=1)),
    named("linear/1-bit/fp16", Product(Format(1, 128, FP16), dtype=FP16, biased=True)),
    named("linear/5-bit/ragged", Product(Format(5, 32), tokens=67, rows=41, columns=160)),
    named("indexed_linear/3-bit/gradient", Product(Format(3), tokens=19, experts=2, columns=128, backward=True)),
    named("indexed_linear/mxfp4/mapped", Product(MXFP4, tokens=9, experts=3, rows=48, biased=True, mapped=True)),
    named("indexed_mlp/2-bit/gelu", Layer((Format(2),) * 3, top_k=None, activation="gelu")),
    named("experts/4-bit/1-token", Layer(tokens=1, top_k=3, experts=8)),
    named("experts/4-bit/crowded", Layer(tokens=70, experts=2)),
    named("experts/mixed/fp16", Layer((Format(6, 32), Format(8, 128, FP32), Format(3, 32)), inner=96, dtype=FP16)),
    named("experts/mxfp4/gpt-oss", Layer((MXFP4,) * 3, activation="clamped_swiglu", biased=True, mapped=True)),
    named("experts/fp32/gelu_tanh", Layer(tokens=3, experts=2, hidden=64, dtype=FP32, activation="gelu_tanh")),
    named("experts/4-bit/gradient", Layer(experts=2, biased=True, backward=True)),
    *(named(f"route/{name}", router) for name, router in ROUTERS.items()),
    named("route/shared-expert", Router(257, Rule(8, shared_expert=True))),
    named("embedding/6-bit", Embedding(Format(6))),
]


def nvidia_configs() -> list[CheckCase]:
    """The main tilings of `hopper` and `ampere`, and every width in their GEMMs. No size is a whole number of steps."""
    layers = {
        "1-seat/split": Layer((Format(3, 32),) * 3, 1, 16, 16, 288, 1056),
        "1-seat/long": Layer((Format(2, 32),) * 3, 1, 2, 2, 96, 8352),
        "1-seat/summed": Layer((Format(5, 32, FP16),) * 3, 2, 7, 64, 160, 928, FP16),
        "1-seat/summed/mxfp4": Layer((MXFP4,) * 3, 1, 10, 8, 4256, 288, biased=True, mapped=True),
        "1-seat/summed/8-bit": Layer((Format(8, 128, FP32),) * 3, 1, 3, 8, 4352, 128),
        "1-seat/spread/two-tiles": Layer((MXFP4,) * 3, 1, 10, 16, 2208, 288, biased=True, mapped=True),
        "1-seat/summed/long": Layer((Format(6, 32),) * 3, 1, 13, 4, 800, 1056, biased=True, mapped=True),
        "1-seat/summed/wide": Layer((MXFP4,) * 3, 1, 10, 4, 4384, 1056, FP16, biased=True),
        "1-seat/spread": Layer((Format(3, 32),) * 3, 1, 10, 4, 1184, 416, activation="gelu", biased=True),
        "1-seat/spread/mxfp4": Layer((MXFP4,) * 3, 1, 10, 16, 160, 288, biased=True, mapped=True),
        "1-seat/spread/8-bit": Layer((Format(8, 128, FP32),) * 3, 1, 3, 8, 1152, 128),
        "1-seat/spread/3-tokens": Layer((Format(1, 128, FP16),) * 3, 3, 4, 64, 256, 128, FP16, "clamped_swiglu"),
        "1-seat/spread/four-rounds": Layer((Format(4, 32),) * 3, 1, 2, 2, 3104, 96),
        "1-seat/spread/ring": Layer((Format(8, 32), Format(6, 32), Format(2, 32)), 1, 9, 3, 1952, 608, FP16),
        "1-seat/spread/ring/5-bit": Layer((Format(5),) * 3, 1, 14, 4, 1216, 640),
        "8-seats/split": Layer((Format(3, 32),) * 3, 3, 2, 4, 1056, 1056),
        "8-seats/half-split": Layer((Format(5, 32, FP16),) * 3, 4, 4, 16, 160, 928, FP16),
        "8-seats": Layer((Format(2, 32),) * 3, 90, 4, 64, 864, 416, activation="gelu"),
        "16-seats": Layer((Format(8, 32), Format(1, 32), Format(6, 32)), 50, 2, 4, 160, 160, biased=True),
        "32-seats": Layer((MXFP4,) * 3, 330, 4, 64, 160, 288, FP16, "clamped_swiglu", biased=True, mapped=True),
        "64-seats": Layer((Format(3, 32), Format(4, 32), Format(5, 32, FP32)), 550, 4, 64, 544, 288),
        "128-seats": Layer((Format(8, 32, FP32),) * 3, 2200, 4, 64, 544, 928),
        "32-seats/gradient": Layer(tokens=250, top_k=4, experts=64, hidden=192, inner=320, backward=True),
        "128-seats/gradient": Layer(tokens=2200, top_k=4, experts=64, hidden=192, inner=576, backward=True),
    }
    cases = [named(f"config/experts/{name}", layer) for name, layer in layers.items()]
    cases.append(named("config/linear/two-slabs", Product(Format(6), 7, rows=6403, columns=1088, biased=True)))
    cases.append(named("config/linear/128-seats", Product(Format(4, 128), 1060, rows=2101, dtype=FP16, biased=True)))
    gradients = {
        "linear/unpacked": Product(Format(3, 32), 4100, rows=200, columns=160, biased=True, backward=True),
        "linear/unpacked/odd-rows": Product(MXFP4, 4100, rows=139, columns=288, dtype=FP16, backward=True),
        "indexed_linear/gradient/8-bit": Product(Format(8, 32, FP32), 6000, 40, 427, 416, mapped=True, backward=True),
        "indexed_linear/gradient/mxfp4": Product(MXFP4, 900, 64, 400, 288, FP16, backward=True),
    }
    cases += [named(f"config/{name}", product) for name, product in gradients.items()]
    scales = itertools.cycle((torch.bfloat16, FP16, FP32))
    formats = [*map(Format, BITS, itertools.cycle(GROUP_SIZES[::-1]), scales), MXFP4]
    lengths = itertools.cycle((768, 4096, 1152, 2176, 5120))
    for format, dtype in itertools.product(formats, (torch.bfloat16, FP16)):
        one_row = Product(format, 1, 0, 41, next(lengths) + format.group_size, dtype, biased=dtype == FP16)
        cases.append(named(f"config/linear/1-seat/{format}/{dtype}".replace("torch.", ""), one_row))
        for block_m, tokens in (8, 200), (32, 1000):
            product = Product(format, tokens, 64, 400, 256 + format.group_size, dtype)
            name = f"config/indexed_linear/{block_m}-seats/{format}/{dtype}"
            cases.append(named(name.replace("torch.", ""), product))
    return cases


def configs(target: Target) -> list[CheckCase]:
    """Every format with each schedule and block_m. Dtypes and activations take turns among them."""
    cases = nvidia_configs() if "ampere" in backends_on(target) else []
    dtypes, activations = itertools.cycle((torch.bfloat16, FP16)), itertools.cycle(ACTIVATIONS)
    main_formats = {*map(Format, BITS, itertools.cycle(GROUP_SIZES)), MXFP4}
    for format in FORMATS:
        own = []
        for tokens in (1, 9, 70):
            layer = Layer((format,) * 3, tokens, 2, 3, 256, 128, next(dtypes), next(activations))
            own.append(named(f"config/experts/{format}/{tokens}-tokens", layer))
        for tokens, dtype in (3, next(dtypes)), (70, next(dtypes)):
            product = Product(format, tokens, dtype=dtype, backward=True)
            own.append(named(f"config/linear/{format}/{tokens}-tokens", product))
        own.append(named(f"config/experts/{format}/fp32", Layer((format,) * 3, inner=128, dtype=FP32, backward=True)))
        own.append(named(f"config/embedding/{format}", Embedding(format)))
        cases += [replace(case, variant=format not in main_formats) for case in own]
    # Each size of the one-launch grouping, and the three launches beyond it.
    for num_pairs, experts in (128, 512), (256, 8), (512, 128), (1024, 512), (2048, 64), (2049, 130):
        product = Product(tokens=num_pairs, experts=experts, rows=64, columns=64, mapped=num_pairs % 512 != 0)
        cases.append(named(f"config/indexed_linear/{num_pairs}-routes", product))
    for dtype in (FP16, FP32):
        cases.append(named(f"config/route/1024-experts/{dtype}".replace("torch.", ""), Router(1024, Rule(16), dtype)))
    return cases

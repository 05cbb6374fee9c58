"""Starts vLLM's engine for each job in a JSON file, and writes what it generated beside the file.

A job has the arguments of `vllm.LLM`, its prompts and the number of tokens to generate. One process serves all,
since importing vLLM takes longer than a tiny model does.
"""

import json
import sys
import time
import traceback
from pathlib import Path
from unittest import mock


def describe(model):
    """The classes of ours that the model has."""
    kinds = [type(each) for module in model.modules() for each in (module, getattr(module, "impl", None))]
    kinds += [type(getattr(module, "quant_method", None)) for module in model.modules()]
    names = {f"{base.__module__}.{base.__name__}" for kind in kinds for base in kind.__mro__}
    return sorted(name.removeprefix("fusewright.vllm.") for name in names if name.startswith("fusewright.vllm."))


def generate(job):
    from vllm import LLM, SamplingParams

    import fusewright
    from fusewright import attention, mla

    llm = LLM(**job["engine"])
    try:
        sampling = SamplingParams(
            temperature=0, max_tokens=job["tokens"], ignore_eos=True, logprobs=-1, detokenize=False
        )
        prompts = [dict(prompt_token_ids=prompt) for prompt in job["prompts"]]
        spies = [mock.patch.object(family, "decode", wraps=family.decode) for family in (attention, mla)]
        with fusewright.trace() as calls, spies[0] as grouped, spies[1] as latent:
            outputs = [each.outputs[0] for each in llm.generate(prompts, sampling, use_tqdm=False)]
        return dict(
            tokens=[list(output.token_ids) for output in outputs],
            scores=[[[step[token].logprob for token in sorted(step)] for step in each.logprobs] for each in outputs],
            operators=sorted({call.operator for call in calls}),  # those of this process, so none with several ranks
            query_tokens=sorted({call.args[0].shape[1] for call in grouped.mock_calls + latent.mock_calls}),
            classes=llm.apply_model(describe)[0],
        )
    finally:
        llm.llm_engine.engine_core.shutdown()


def main(file):
    import vllm.v1.worker.gpu_worker  # noqa: F401  once here, and not in each rank that is forked
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()  # or each architecture imports vLLM once more
    for name, job in json.loads(file.read_text()).items():
        began = time.time()
        try:
            result = generate(job)
        except Exception:
            result = dict(error=traceback.format_exc())
        file.with_name(f"{name}.json").write_text(json.dumps(result))
        print(f"{name} took {time.time() - began:.1f} s", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Prints what loading the plugin adds to vLLM, what it says of another release, and which commands vLLM refuses."""

import json
import sys
from unittest import mock


def refusal(commands):
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    for command in commands:
        try:
            parser.parse_args(command)
        except SystemExit:
            yield command


def facts(checkpoint, commands):
    import vllm.engine.arg_utils
    import vllm.plugins

    before = set(sys.modules)
    vllm.plugins.load_general_plugins()
    modules = sorted(set(sys.modules) - before)

    from fusewright.vllm import register, versions

    versions.installed.cache_clear()
    with mock.patch.object(versions.metadata, "version", return_value="0.99.1"):
        try:
            message = str(vllm.transformers_utils.config.get_config(checkpoint, trust_remote_code=False))
        except RuntimeError as error:
            message = str(error)
        # A release that has dropped something that the plugin needs to start.
        with mock.patch.dict(vars(vllm.transformers_utils.config)), mock.patch("logging.Logger.warning") as warn:
            del vllm.transformers_utils.config._CONFIG_FORMAT_TO_CONFIG_PARSER
            register()
    versions.installed.cache_clear()
    warnings = [call.args[0] for call in warn.mock_calls]
    return dict(modules=modules, message=message, warnings=warnings, refused=list(refusal(commands)))


if __name__ == "__main__":
    print(json.dumps(facts(sys.argv[1], json.loads(sys.argv[2]))))

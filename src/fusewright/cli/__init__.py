"""The `fusewright` command."""

import typer

from fusewright.cli import bench, chat, check, compile, generate, info, quantize, tour

app = typer.Typer(
    help="Run and quantise models, and check, time and compile fusewright's operators.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("tour")(tour.tour)
app.command("check")(check.check)
app.command("bench")(bench.bench)
app.command("report")(bench.report)
app.command("compile")(compile.compile_kernels)
app.command("info")(info.info)
app.command("quantize")(quantize.quantize)
app.command("generate")(generate.generate)
app.command("chat")(chat.chat)

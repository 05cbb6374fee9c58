from fusewright.cli import app

app(prog_name="fusewright")

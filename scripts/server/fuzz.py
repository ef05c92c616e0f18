"""Runs schemathesis on the server's OpenAPI description, and fails on any 5xx.

Install schemathesis in an environment of its own, and name its command with --schemathesis.
"""

import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from launch import arguments, serving

# With a random model name, nearly every request would end at a 404.
HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
        case.body["model"] = "fuzzed"
"""


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--schemathesis", default="schemathesis", metavar="COMMAND")
    parser.add_argument("--examples", type=int, default=200, help="For each route.")
    args, more = parser.parse_known_args()
    flags = ["--served-model-name=fuzzed", "--max-model-len=256", "--max-n=4"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser=hermes", "--reasoning-parser=qwen3"]
    with serving(args.model, *flags) as (url, _), tempfile.TemporaryDirectory() as folder:
        Path(folder, "hooks.py").write_text(HOOKS)
        Path(folder, "schemathesis.toml").write_text('hooks = "hooks"\n')
        checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
        command = [args.schemathesis, "run", f"{url}/openapi.json", f"--checks={checks}"]
        command += [f"--max-examples={args.examples}", "--suppress-health-check=all", *more]
        status = subprocess.run(command, cwd=folder).returncode
        with urllib.request.urlopen(f"{url}/metrics") as metrics:  # To show how deep it reached.
            counts = ("vllm:request_success_total", "lockstep:error_responses_total")
            print(*(line for line in map(bytes.decode, metrics) if line.startswith(counts)), sep="")
    sys.exit(status)


if __name__ == "__main__":
    main()

"""`lockstep run-batch`"""

import argparse
import datetime
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from lockstep.api.cli.common import Commands, add_command, engine_args
from lockstep.api.cli.sampling_flags import add_sampling_flags, sampling_fields
from lockstep.api.config.engine_args import EngineArgs
from lockstep.api.config.flags import add_flags
from lockstep.api.config.server_settings import RequestSettings, as_list
from lockstep.api.engine import LLMEngine
from lockstep.api.llm import LLM
from lockstep.cluster.arithmetic import NoSuchKernelsError
from lockstep.cluster.declaration import SettingError, declared
from lockstep.cluster.errors import ClusterError
from lockstep.scheduler.sampling_params import SamplingParams

if TYPE_CHECKING:
    from lockstep.api.batch.job import Job, Summary

logger = logging.getLogger("lockstep")

_TOO_MANY_ROWS_FAILED = 3
_RESUME = "the rows that were saved are kept; run the same command again to resume"


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(text)


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "run-batch",
        run,
        "Answer a file of requests. Run it again to resume. Exits 0 if at most --max-failed-rows "
        "rows failed, 3 if more did, and with another code if the job did not finish.",
        "-i IN -o OUT --model MODEL [options]",
    )
    add = parser.add_argument
    add("-i", "--input-file", required=True, metavar="IN", help="The rows: a path or a URL.")
    add("-o", "--output-file", required=True, metavar="OUT", help="The results: a path or a URL.")
    add("--overwrite", action="store_true", help="Discard OUT and its state, and start again.")
    add("--receipts", action="store_true", help="Give every answer a receipt.")
    add(
        "--max-failed-rows",
        type=_count,
        default=0,
        metavar="N",
        help="The most error rows with which the job exits 0. Default: 0.",
    )
    add(
        "--date",
        metavar="YYYY-MM-DD",
        help="The date that a chat template sees. By default, the day on which the job starts.",
    )
    add(
        "--fail-unrunnable-rows",
        action="store_true",
        help="Make error rows of those that this cluster cannot run, and finish without them.",
    )
    add(
        "--same-tokenizer",
        action="store_true",
        help="Resume a job of version 1 although transformers now builds its tokenizer otherwise.",
    )
    add("--served-model-name", metavar="NAME", help="The model's name in the results.")
    add_sampling_flags(parser)
    add_flags(parser, RequestSettings, "requests")
    EngineArgs.add_cli_args(parser)


def _job(args: argparse.Namespace, settings: EngineArgs) -> "Job":
    from lockstep.api.batch.job import Job

    defaults: dict[str, Any] = sampling_fields(args)
    SamplingParams.from_optional(**{"max_tokens": None, **defaults})  # Not an error in every row.
    protocol = {
        name: value
        for name, setting in declared(RequestSettings).items()
        if (value := getattr(args, name)) != setting.default
    }
    RequestSettings(**protocol)
    if date := args.date or settings.chat_template_date:
        try:
            date = datetime.date.fromisoformat(date).isoformat()
        except ValueError:
            raise SettingError(f"the date must be a day as YYYY-MM-DD, not {date!r}") from None
    return Job(
        input=args.input_file,
        output=args.output_file,
        seed=settings.seed,
        date=date,
        receipts=args.receipts,
        defaults=defaults,
        protocol=protocol,
        model_name=next(iter(as_list(args.served_model_name)), None),
        overwrite=args.overwrite,
        fail_unrunnable_rows=args.fail_unrunnable_rows,
        same_tokenizer=args.same_tokenizer,
        arithmetic=settings.arithmetic,
    )


def _load(job: "Job", settings: EngineArgs) -> LLM:
    """A job goes on in the arithmetic in which it began, whatever the default is here."""
    from lockstep.api.batch.job import began_with

    if not (made_with := began_with(job)):
        return LLM.from_engine_args(settings)
    logger.info("the job began with arithmetic %d, and keeps it", made_with.arithmetic)
    try:
        return LLM.from_engine_args(made_with.settings(settings))
    except NoSuchKernelsError as error:
        raise SettingError(
            f"the job began with arithmetic {made_with.arithmetic}, and can go on in no other "
            f"unless --overwrite starts it again; {error}"
        ) from None


def _describe(summary: "Summary") -> str:
    text = (
        f"{summary.rows} rows: {summary.rows - summary.failed} answered, {summary.failed} failed."
    )
    if summary.resumed == summary.rows:
        return f"{text} All were done already."
    return (
        f"{text} This run did {summary.rows - summary.resumed} in {summary.seconds:.1f} s, "
        f"at {summary.tokens / summary.seconds:.0f} tokens/s."
    )


def _terminated(number: int, frame: object) -> None:
    raise SystemExit(128 + number)


def run(args: argparse.Namespace) -> int:
    from lockstep.api.batch.job import run_job
    from lockstep.api.batch.storage import StorageError

    settings = engine_args(args)

    @contextmanager
    def start_engine() -> Iterator[LLMEngine]:
        with _load(job, settings) as llm:
            signal.signal(signal.SIGTERM, _terminated)  # Again, since joining Ray sets its own.
            yield llm.llm_engine

    job = _job(args, settings)
    before = signal.signal(signal.SIGTERM, _terminated)
    try:
        summary = run_job(job, start_engine)
    except (StorageError, ClusterError) as error:
        print(f"lockstep: {error}\nlockstep: {_RESUME}", file=sys.stderr)
        return 1
    except (KeyboardInterrupt, SystemExit):
        print(f"lockstep: stopped; {_RESUME}", file=sys.stderr)
        raise
    finally:
        signal.signal(signal.SIGTERM, before)
    print(_describe(summary))
    return _TOO_MANY_ROWS_FAILED if summary.failed > args.max_failed_rows else 0

"""The command line, which is TGI's."""

import os
import socket
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import grpc
import typer
from tqdm import tqdm

from tgi_adapter.benchmark.runs import BenchmarkError, Run, Shard
from tgi_adapter.benchmark.tables import latency_table, markdown, throughput_table
from tgi_backends.common.streams import guard_streams
from tgi_proto.v3 import generate_pb2 as pb

_TGI_SOCKET = Path("/tmp/text-generation-server-0")
_BATCH_SIZES = (1, 2, 4, 8, 16, 32)
_UINT32_MAX = 2**32 - 1

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _flag(name: str, short: str = "", text: str = "As in a request.", **limits: Any) -> Any:
    names = [f"--{name}", short] if short else [f"--{name}"]
    return typer.Option(*names, help=text, envvar=name.upper().replace("-", "_"), **limits)


def _count(name: str, short: str = "", text: str = "As in a request.", least: int = 1) -> Any:
    return _flag(name, short, text, min=least, max=_UINT32_MAX, metavar="N")


@app.command(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
def benchmark(
    tokenizer_name: Annotated[str | None, _flag("tokenizer-name", "-t", "The model's name in the table.")] = None,
    revision: Annotated[str | None, _flag("revision", text="No effect: prompts are random token ids.")] = None,
    batch_size: Annotated[
        list[int] | None,
        typer.Option("--batch-size", "-b", min=1, max=4096, help="Repeatable. Unset: 1, 2, 4, 8, 16 and 32."),
    ] = None,
    sequence_length: Annotated[int, _count("sequence-length", "-s", "Tokens in each prompt.")] = 10,
    decode_length: Annotated[int, _count("decode-length", "-d", "Tokens to generate for each prompt.")] = 8,
    runs: Annotated[int, _count("runs", "-r", "Timed runs of each batch size.")] = 10,
    warmups: Annotated[int, _count("warmups", "-w", "Runs before those, which are not timed.", 0)] = 1,
    master_shard_uds_path: Annotated[
        Path | None, _flag("master-shard-uds-path", "-m", "Rank 0's socket. Unset: that of the one server here.")
    ] = None,
    temperature: Annotated[float | None, _flag("temperature")] = None,
    top_k: Annotated[int | None, _count("top-k", least=0)] = None,
    top_p: Annotated[float | None, _flag("top-p")] = None,
    typical_p: Annotated[float | None, _flag("typical-p")] = None,
    repetition_penalty: Annotated[float | None, _flag("repetition-penalty")] = None,
    frequency_penalty: Annotated[float | None, _flag("frequency-penalty")] = None,
    watermark: Annotated[bool, _flag("watermark")] = False,
    do_sample: Annotated[bool, _flag("do-sample")] = False,
    top_n_tokens: Annotated[int | None, _count("top-n-tokens", least=0)] = None,
) -> None:
    """Measure the latency and throughput of prefill and decode, for each batch size, on a running shard."""
    sampling: dict[str, Any] = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "typical_p": typical_p,
        "repetition_penalty": repetition_penalty,
        "frequency_penalty": frequency_penalty,
        "watermark": watermark,
        "do_sample": do_sample,
    }
    template = pb.Request(parameters=pb.NextTokenChooserParameters(**sampling), top_n_tokens=top_n_tokens)
    results: dict[int, list[Run]] = {size: [] for size in batch_size or _BATCH_SIZES}
    path = master_shard_uds_path or _find_socket()
    with grpc.insecure_channel(f"unix:{path}", [("grpc.max_receive_message_length", -1)]) as channel:
        shard = Shard(channel, path, template)
        with tqdm(total=len(results) * (warmups + runs), unit="run") as progress:
            for size, timed in results.items():
                progress.set_description(f"Batch size {size}")
                for number in range(warmups + runs):
                    run = shard.run(size, sequence_length, decode_length)
                    if number >= warmups:
                        timed.append(run)
                    progress.update()
    settings = {"model": tokenizer_name, "sequence_length": sequence_length, "decode_length": decode_length}
    settings |= {"runs": runs, "warmups": warmups, "top_n_tokens": top_n_tokens, **sampling}
    given = [[name.replace("_", " ").title(), str(value)] for name, value in settings.items() if value]
    tables = ([["Parameter", "Value"], *given], latency_table(results), throughput_table(results))
    typer.echo("\n\n".join(map(markdown, tables)))


def _find_socket() -> Path:
    """Our launcher keeps its sockets in a private folder, unless it is given --shard-uds-path."""
    given = os.environ.get("SHARD_UDS_PATH", "").strip()
    places = [Path(f"{given}-0")] if given else [_TGI_SOCKET, *Path(tempfile.gettempdir()).glob("lightshard-*/shard-0")]
    match [place for place in places if _accepts_connections(place)]:
        case [only]:
            return only
        case []:
            raise BenchmarkError(
                "No shard is running. Start the server and run this as its user, or give a --master-shard-uds-path."
            )
        case several:
            raise BenchmarkError(f"Choose a --master-shard-uds-path from {', '.join(map(str, several))}.")


def _accepts_connections(path: Path) -> bool:
    """A container that was killed and started again still has its old sockets."""
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(10)
        try:
            client.connect(str(path))
        except OSError:
            return False
    return True


def main() -> None:
    guard_streams()
    try:
        app(prog_name="text-generation-benchmark")
    except BenchmarkError as error:
        sys.exit(f"Error: {error}")
    except grpc.RpcError as error:
        sys.exit(f"Error: the shard failed during the benchmark ({error.details()}). See the server's log.")

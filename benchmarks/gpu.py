"""Times a training step on one GPU, under bfloat16 autocast: plait, eager PyTorch and torch.compile.

Each contender has its own process. All start, and torch.compile's compile, at once. Then each has the machine to
itself for its first steps, three timed runs and a profile, and ends.
"""

import argparse
import contextlib
import functools
import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import gpu_report
import kernel_profile
from architectures import gpt2, llama, vit
from gpu_contenders import CONTENDERS
from gpu_report import Result
from supervision import ProcessFailure, Supervised

MODELS = {
    "llama": llama(2048, 16, 128_256, 4, 2048),
    "gpt2": gpt2(768, 12, 50_257, 16, 1024),
    "vit": vit(768, 12, 1000, 128, 196),
}
TOYS = {"llama": llama(64, 2, 256, 2, 32), "gpt2": gpt2(64, 2, 257, 4, 32), "vit": vit(64, 2, 10, 4, 4)}
# The three compiled models' first passes need about 55 GiB together. That leaves no room for others' first steps.
BYTES_TO_COMPILE_AT_ONCE = 70 * 2**30
TOP_KERNELS = 15


def parse_options(has_gpu: bool) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    possible = [name for name in CONTENDERS if has_gpu or name != "compile"]
    parser.add_argument("--contenders", nargs="+", choices=possible, default=possible)
    parser.add_argument("--steps", type=int, default=20, help="in each of the three timed runs")
    parser.add_argument("--profiles", type=Path, metavar="FOLDER", help="write every kernel's time there")
    parser.add_argument("--toy", action="store_true", help="tiny sizes; with no GPU, on the mock and the CPU")
    parser.add_argument("--float32", action="store_true", help="without autocast")
    parser.add_argument("--start-timeout", type=float, default=240, help="seconds to import and compile")
    parser.add_argument("--timeout", type=float, default=90, help="seconds for a contender's steps")
    options = parser.parse_args()
    if not has_gpu and not options.toy:
        parser.error("PyTorch sees no GPU. Only --toy runs without one.")
    if options.steps < 1:
        parser.error("--steps must be at least 1.")
    if options.profiles:
        options.profiles.mkdir(parents=True, exist_ok=True)
    return options


@contextlib.contextmanager
def noting_failure(result: Result) -> Iterator[None]:
    try:
        yield
    except ProcessFailure as failure:
        result.failure = str(failure)
        print(f"\n{result} FAILED: {failure}", flush=True)


def prepare(result: Result, process: Supervised, seconds: float) -> None:
    with noting_failure(result):
        process.call("prepare", seconds)


def take_turn(result: Result, process: Supervised, options: argparse.Namespace, card: str) -> None:
    with noting_failure(result):
        result.timing = process.call("time", options.timeout)
        cells = gpu_report.row(result, [], card)
        print(f"\n{result}:", "; ".join(f"{name} {cell}" for name, cell in cells.items() if cell), flush=True)
        result.kernels = process.call("profile", options.timeout)
        print(kernel_profile.listing(result.kernels[:TOP_KERNELS], short=True), end="", flush=True)
        if options.profiles:
            file = options.profiles / f"{result.model}-{result.contender}.txt"
            file.write_text(kernel_profile.listing(result.kernels, short=False))
    process.close()


def race(results: list[Result], options: argparse.Namespace, card: str, at_once: bool) -> None:
    start = time.perf_counter()
    # A fork saves repeating the imports, but cannot use CUDA if one of them has touched it.
    start_method = "spawn" if torch.cuda.is_available() else "forkserver"
    multiprocessing.set_forkserver_preload(["gpu_contenders", "transformers.modeling_utils", "torch._dynamo"])
    with ThreadPoolExecutor(len(results) if at_once else 1) as threads, contextlib.ExitStack() as processes:
        turns = []
        # The compiled models go first, since only they hold memory while they wait.
        for result in sorted(results, key=lambda each: each.contender != "compile"):
            workload = (TOYS if options.toy else MODELS)[result.model]
            make = functools.partial(CONTENDERS[result.contender], workload, options.steps, not options.float32)
            turns.append((result, processes.enter_context(contextlib.closing(Supervised(make, start_method)))))
        list(threads.map(lambda turn: prepare(turn[0], turn[1], options.start_timeout), turns))
        print(f"Imported and compiled in {time.perf_counter() - start:.0f} s.", flush=True)
        for result, process in turns:
            if result.failure is None:
                take_turn(result, process, options, card)
    print(f"\nDone in {time.perf_counter() - start:.0f} s.")


def main() -> None:
    from run import print_table  # loads plait, which the peers' processes must not

    has_gpu = torch.cuda.is_available()
    options = parse_options(has_gpu)
    card = torch.cuda.get_device_name(0) if has_gpu else "No GPU"
    at_once = options.toy or torch.cuda.get_device_properties(0).total_memory >= BYTES_TO_COMPILE_AT_ONCE
    title = f"{card}, PyTorch {torch.__version__}"
    print(title, flush=True)
    results = [Result(m, c) for m in MODELS for c in CONTENDERS if m in options.models and c in options.contenders]
    race(results, options, card, at_once)
    print_table(title, {str(result): gpu_report.row(result, results, card) for result in results})
    if problems := gpu_report.problems(results):
        print("", *(f"FAILED {problem}" for problem in problems), sep="\n")
        raise SystemExit(1)


if __name__ == "__main__":
    main()

"""When `torch_compile` pays: our step with it and without, and what compiling costs from an empty cache."""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

from common import ON_GPU, SHAPES, Meter, Results, chats, claims, make_model
from compare import Setup, train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="gpu" if ON_GPU else "cpu")
    parser.add_argument("--book", type=int, default=32768 if ON_GPU else 4096, help="tokens in a book")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    results = Results(arguments.json, shape=arguments.shape, book=arguments.book)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{scratch}/inductor"
        model = make_model(Path(scratch), arguments.shape)
        cases = {"Short chats": chats(2, arguments.book // 256), "One claim": claims(1, 1, arguments.book)}
        for title, rows in cases.items():
            pairs = [
                [train(Setup("ours", compiled), model, rows, 3, Meter()) for compiled in (False, True)]
                for _ in range(arguments.repeats)
            ]
            eager, compiled = (statistics.median(meter.seconds for meter in side) for side in zip(*pairs, strict=True))
            ratios = ", ".join(f"{plain.seconds / fast.seconds:.2f}x" for plain, fast in pairs)
            start, end = pairs[0][1].ends[:2]
            results.add(**{title: {"seconds": eager, "compiled": compiled, "first compiled step": end - start}})
            print(f"{title}: {eager:.2f} s, compiled {compiled:.2f} s ({ratios}); first step {end - start:.0f} s")


if __name__ == "__main__":
    main()

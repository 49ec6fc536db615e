"""Layout changes, activations and matmuls in fp32 and bf16, checked and timed against NumPy."""

import statistics
import sys
import time

import numpy as np

import onednn_ops as dnn
from onednn_ops.base.output import progress, table

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, dtype=np.float32)


def widened(function):
    """NumPy has no fast or accurate bf16 arithmetic: compute in fp32 and round once."""

    def call(*inputs):
        result = function(*(x.astype(np.float32, copy=False) for x in inputs))
        return result.astype(inputs[0].dtype, copy=False)

    return call


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def jobs(dtype):
    """Each job is its name, our call, NumPy's call, and the relative error allowed."""
    images = normal(8, 64, 56, 56).astype(dtype)
    channels_last = normal(8, 56, 56, 64).astype(dtype)
    x = normal(1024, 1024).astype(dtype)
    tokens, weights = normal(128, 768).astype(dtype), normal(768, 3072).astype(dtype)
    packed = dnn.pack(weights)
    # NumPy gets its operands in fp32 beforehand, so its matmul does not pay for the casts.
    tokens32, weights32 = tokens.astype(np.float32), weights.astype(np.float32)
    rounding = 1e-5 if dtype == np.float32 else 2**-8
    return [
        (
            "NCHW to NHWC, 8x64x56x56",
            lambda: dnn.nchw_to_nhwc(images),
            lambda: np.ascontiguousarray(images.transpose(0, 2, 3, 1)),
            0,
        ),
        (
            "NHWC to NCHW, 8x56x56x64",
            lambda: dnn.nhwc_to_nchw(channels_last),
            lambda: np.ascontiguousarray(channels_last.transpose(0, 3, 1, 2)),
            0,
        ),
        ("tanh, 1024x1024", lambda: dnn.tanh(x), lambda: widened(np.tanh)(x), rounding),
        (
            "gelu (tanh form), 1024x1024",
            lambda: dnn.gelu(x, approximate="tanh"),
            lambda: widened(gelu)(x),
            rounding,
        ),
        (
            "matmul, 128x768x3072",
            lambda: dnn.matmul(tokens, weights),
            lambda: tokens32 @ weights32,
            rounding,
        ),
        (
            "packed matmul, 8x768x3072",
            lambda: dnn.matmul(tokens[:8], packed),
            lambda: tokens32[:8] @ weights32,
            rounding,
        ),
    ]


def seconds(call):
    # BLAS threads spin for a while after their last job; let them go to sleep first.
    time.sleep(0.15)
    times = []
    while len(times) < 5 or sum(times) < 0.1:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare(job, devices):
    """One row for each device, and whether all of them agree with NumPy."""
    name, ours, with_numpy, allowed = job
    expected = with_numpy().astype(np.float64)
    numpy_seconds = seconds(with_numpy)
    rows, agree = [], True
    for device in devices:
        with dnn.device(device):
            with dnn.record() as calls:
                actual = ours().astype(np.float64)
            our_seconds = seconds(ours)
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        agree &= bool(error <= allowed)
        verdict = "identical" if error == 0 else f"error {error:.0e}"
        rows.append(
            [
                "" if rows else name,
                device,
                f"{numpy_seconds * 1e3:.2f} ms",
                f"{our_seconds * 1e3:.2f} ms",
                f"{numpy_seconds / our_seconds:.1f}x",
                verdict if error <= allowed else f"WRONG: {verdict}",
                calls[-1].backend,
                calls[-1].kernel,
            ]
        )
    return rows, agree


def main():
    info = dnn.info()
    library = f"oneDNN {info['onednn']['version']}" if info["onednn"] else "no oneDNN"
    print(f"onednn_ops {info['version']}; {library}; {info['cpu']}; threads {info['threads']}")
    print('Device "onednn" forces a oneDNN primitive; "auto", the default, follows a table.')
    devices = ["onednn", "auto"] if info["onednn"] else ["auto"]
    all_agree = True
    for title, dtype in [("fp32", np.float32), ("bf16", dnn.bfloat16)]:
        rows = []
        for job in progress(jobs(dtype), lambda job: job[0]):
            job_rows, agree = compare(job, devices)
            rows += job_rows
            all_agree &= agree
        headers = [title, "device", "NumPy", "ours", "speedup", "result", "backend", "kernel"]
        print(f"\n{table(headers, rows)}", flush=True)
    print("\nEvery result agrees with NumPy's." if all_agree else "\nSome results are WRONG.")
    print("Errors are relative L2. For bf16, NumPy computes in fp32; its matmul skips the casts.")
    print("These timings are a quick look. For careful ones: .venv/bin/onednn-ops bench")
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())

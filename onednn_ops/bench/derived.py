"""Files that onnxruntime's own tools make from the fp32 models: quantised, halved and optimised."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from onednn_ops.base.dtypes import Array
from onednn_ops.bench import exports, models


def _static(form: str, source: Path, target: Path) -> None:
    from onnxruntime import quantization

    images = (models.feeds("resnet-50", seed=seed) for seed in range(4))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, Array] | None:
            return next(images, None)

    # onnxruntime runs signed inputs slowly on x86, except as pairs, so its quantiser advises this.
    unsigned = {"activation_type": quantization.QuantType.QUInt8} if form == "QOperator" else {}
    how = {"quant_format": quantization.QuantFormat[form], **unsigned}
    quantization.quantize_static(source, target, Reader(), **how)


def _halved(source: Path, target: Path) -> None:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), target)


def _optimised(source: Path, target: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), "bert", num_heads=12, hidden_size=384).save_model_to_file(
        str(target)
    )


def _in_blocks(source: Path, target: Path, **options: int) -> None:
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(onnx.load(source), **options)
    quantiser.process()
    quantiser.model.save_model_to_file(str(target))


# Each with the model that it is made from.
DERIVED: dict[str, tuple[str, Callable[[Path, Path], None]]] = {
    "resnet-50-qdq": ("resnet-50", partial(_static, "QDQ")),
    "resnet-50-qoperator": ("resnet-50", partial(_static, "QOperator")),
    "minilm-fp16": ("minilm", _halved),
    "minilm-optimised": ("minilm", _optimised),
    "minilm-4-bit": ("minilm", _in_blocks),
    "minilm-4-bit-level-4": ("minilm", partial(_in_blocks, block_size=32, accuracy_level=4)),
}


def path(name: str) -> Path:
    source, make = DERIVED[name]
    return exports.made_once(exports.cache() / f"{name}.onnx", partial(make, models.path(source)))

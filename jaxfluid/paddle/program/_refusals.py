"""Why an op has no entry, where that is more than an omission."""

import re

PACKED = "it works on packed sequences (LoD), and only dense tensors are supported"
TRAINING = "it belongs to a training program; export the model for inference, and train that here"

_REASONS = {
    r".*_grad|(sgd|momentum|adam|adamw|adamax|adagrad|adadelta|rmsprop|lamb|ftrl)_?": TRAINING,
    r".*quant.*|moving_average_abs_max_scale": (
        "it belongs to a quantised program; export the model without quantisation"
    ),
    r"sequence_.*|.*lod.*|lstmp?|gru|crf_decoding|linear_chain_crf|ctc_align|im2sequence"
    r"|beam_search.*|shrink_rnn_memory|max_sequence_len": PACKED,
    r"where_index|nonzero|masked_select|unique.*|.*nms\d?|generate_proposals.*"
    r"|(distribute|collect)_fpn_proposals|bincount": (
        "the shape of its result depends on the data, and XLA needs fixed shapes"
    ),
    r"conditional_block.*": "its condition is not one boolean",
}


def reason(op_type: str) -> str:
    found = (why for pattern, why in _REASONS.items() if re.fullmatch(pattern, op_type))
    return next(found, "this op is not implemented")

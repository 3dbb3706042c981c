"""Fine-tuning any model: parts in eval mode, 16-bit products, recomputation and LoRA."""

from jaxfluid.tuning._lora import add_lora, merge_lora, with_base, without_base
from jaxfluid.tuning._tune import tune
from jaxfluid.tuning._tuned import Tuned

__all__ = ["Tuned", "add_lora", "merge_lora", "tune", "with_base", "without_base"]

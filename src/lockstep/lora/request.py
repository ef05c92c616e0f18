"""vLLM's path for a name that programs import even when they use no adapter."""


class LoRARequest:
    def __init__(self, *arguments: object, **keywords: object) -> None:
        raise ValueError("Lockstep does not support LoRA; merge the adapter into the weights")

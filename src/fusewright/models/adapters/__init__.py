"""LoRA adapters of PEFT on packed weights."""

mode: bf16-mixed

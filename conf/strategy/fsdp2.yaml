name: fsdp2

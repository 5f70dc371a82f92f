mode: 32-true

mode: 16-mixed

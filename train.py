from lightning_finetune.commands.train import main

if __name__ == "__main__":
    main()

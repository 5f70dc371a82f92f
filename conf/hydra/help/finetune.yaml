app_name: lightning-finetune
header: Fine-tune a pretrained model, and export a verified file for C++ and Java.
footer: Hydra's own flags (--multirun, --config-dir, --cfg job) are listed by --hydra-help.
template: |
  ${hydra.help.header}

  Usage: ${hydra.help.app_name} +experiment=NAME [KEY=VALUE ...]

    ${hydra.help.app_name} +experiment=bert_reviews
    ${hydra.help.app_name} +experiment=bert_reviews data.path=reviews.csv dry_run=true

  Choices (GROUP=OPTION):

  $APP_CONFIG_GROUPS
  Keys (KEY=VALUE; add +experiment=NAME to --help to see those of its model and data):

  $CONFIG
  ${hydra.help.footer}

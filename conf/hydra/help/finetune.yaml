# Only for --help with an experiment. commands/train.py has the plain one.
app_name: lightning-finetune
template: |
  Choices (GROUP=OPTION):

  $APP_CONFIG_GROUPS
  Keys (KEY=VALUE), which docs/configuration.md explains:

  $CONFIG

_target_: lightning.pytorch.loggers.MLFlowLogger
experiment_name: ${oc.env:MLFLOW_EXPERIMENT_NAME,lightning-finetune}
# With null, the run's folder.
run_name: null
# With null, MLFLOW_TRACKING_URI, or else logs/mlflow.db in the run's folder.
tracking_uri: null

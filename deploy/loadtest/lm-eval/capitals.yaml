# A task that needs no download, to prove the path. The data's path is from the repository's root.
task: capitals
dataset_path: json
dataset_kwargs:
  data_files:
    test: deploy/loadtest/lm-eval/capitals.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "The capital of {{country}} is"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true

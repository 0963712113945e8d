# A task for lm-evaluation-harness: perplexity on a local text file. docs/quantizing.md has the command.
task: readme
dataset_path: text
dataset_kwargs:
  data_files: {test: README.md}
  sample_by: document
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: text
metric_list:
  - metric: word_perplexity
  - metric: bits_per_byte

- id: gradlint
  name: gradlint
  description: Finds PyTorch code that silently cuts the autograd graph. Installs no torch and runs none of your code.
  entry: gradlint check --force-exclude
  language: python
  types_or: [python, jupyter]
  # One run follows imports across all the files; parallel batches would repeat that work, and the findings.
  require_serial: true
  minimum_pre_commit_version: "2.9.2"

# From this directory: databricks bundle deploy --var node_type=TYPE, and then databricks bundle run derec --var node_type=TYPE
bundle:
  name: derec-simpro

sync:
  paths: [../..]

variables:
  a: {default: main.clean_room.a, description: The first party's table}
  b: {default: main.clean_room.b, description: The second party's table}
  subject: {default: user_id, description: The column that identifies a subject}
  out: {default: main.derec, description: An existing schema for the output tables}
  files: {default: /Volumes/main/derec/files/run, description: A directory in a Volume for the report and the models}
  node_type: {description: The cloud's instance type}
  runtime: {default: 17.3.x-cpu-ml-scala2.13, description: With GPUs 17.3.x-gpu-ml-scala2.13}

artifacts:
  wheel:
    type: whl
    path: ../..
    build: python3 -m pip wheel --no-deps --wheel-dir dist .

resources:
  jobs:
    derec:
      name: derec
      max_concurrent_runs: 1
      tasks:
        - task_key: run
          python_wheel_task:
            package_name: derec_simpro
            entry_point: derec
            parameters:
              - run
              - a=${var.a}
              - b=${var.b}
              - --subject=${var.subject}
              - --out=${var.out}
              - --files=${var.files}
              - --overwrite
          libraries:
            - whl: ../../dist/*.whl
          new_cluster:
            spark_version: ${var.runtime}
            node_type_id: ${var.node_type}
            num_workers: 2
            data_security_mode: SINGLE_USER
            spark_env_vars:
              # The ML runtime has all of the wheel's dependencies, and its pyspark and Delta must not be replaced.
              PIP_NO_DEPS: "1"

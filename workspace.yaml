load_from:
  - python_module:
      module_name: shardyard.definitions
      location_name: shardyard
      working_directory: .

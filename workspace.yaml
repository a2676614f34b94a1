load_from:
  - python_module:
      module_name: sensors.definitions
      location_name: fill-comment-fields

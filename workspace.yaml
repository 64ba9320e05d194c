load_from:
  - python_module: migration_assets.definitions

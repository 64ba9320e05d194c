from migration_assets.cli.main import main

main()

from shardyard_assets.convert import main

main()

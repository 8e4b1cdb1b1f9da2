from tgi_adapter.cli import main

main()

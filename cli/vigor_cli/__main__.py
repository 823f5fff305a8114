from vigor_cli.main import main

raise SystemExit(main())

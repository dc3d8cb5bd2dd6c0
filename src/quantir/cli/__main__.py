from quantir.cli.main import main

raise SystemExit(main())

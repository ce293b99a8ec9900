"""Watches a Ray job's workers: `runtime_env={"py_executable": "python -m shoal.integrations.watch"}`.

A `py_executable` of your own follows those words.
"""

if __name__ == "__main__":
    import sys

    from shoal._apps.watch.parent import main

    main(sys.argv[1:])

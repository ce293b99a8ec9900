"""Variables that make torch faster on CPUs. The user's own values win."""

TUNING = {
    # Idle threads soon sleep, instead of spinning against the next role.
    "GOMP_SPINCOUNT": "10000",
    # Huge pages: large temporaries otherwise cost a page fault every 4 KiB.
    "THP_MEM_ALLOC_ENABLE": "1",
}

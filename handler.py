"""The RunPod worker. Off the platform, it runs one job and prints the answer: see --help."""

from prong.cli import main

if __name__ == "__main__":
    main()

from podlease.engines.contract import run_engine
from podlease.engines.simulate.story import simulate

if __name__ == "__main__":
    run_engine(simulate)

# Installs a bundle's maxdeck into ./venv, on the Python version $1. It needs no root.
# uv downloads that Python if the host lacks it, and its cache makes later installs take seconds.
set -eu
tools=$HOME/.maxdeck/tools
PATH=$PATH:$HOME/.local/bin:$tools/bin

if ! command -v uv > /dev/null; then
  mkdir -p "$tools"
  (
    flock 9 || true  # Hosts may share a home folder.
    command -v uv > /dev/null ||
      python3 -m pip install --quiet --target "$tools" uv ||
      curl --fail --silent --show-error --location https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL=$tools/bin sh
  ) 9> "$tools.lock"
fi

uv venv --quiet --no-project --python "$1" venv
uv pip install --quiet --python venv/bin/python --requirement requirements.txt
echo "$PWD/source" > "venv/lib/python$1/site-packages/maxdeck.pth"
venv/bin/python -P -m maxdeck --version

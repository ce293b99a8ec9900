# An image for `shoal submit --engine kubernetes`, to add your code to. See docs/kubernetes.md.
#
#   docker build --tag shoal .
#   docker build --tag shoal --build-arg EXTRAS=kubernetes .    # without torch and transformers

ARG PYTHON=3.11

FROM python:${PYTHON}-bookworm AS wheel
WORKDIR /source
COPY CMakeLists.txt LICENSE README.md pyproject.toml ./
COPY src src
COPY python python
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

# PyPI's torch brings CUDA's libraries, and the node supplies the driver.
FROM python:${PYTHON}-slim-bookworm
ARG EXTRAS=kubernetes,llm
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install --no-cache-dir "$(echo /wheels/shoal-*.whl)[${EXTRAS}]"
# GKE mounts the driver there, and leaves it to the image to look.
ENV PATH=${PATH}:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64
RUN useradd --create-home --uid 1000 shoal
# By number, so that `runAsNonRoot` can check it.
USER 1000
WORKDIR /home/shoal

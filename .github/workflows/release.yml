# Builds and tests the wheels and the images. On a tag such as v0.1.0, it also publishes them.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  version:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag is the package's version
        if: github.ref_type == 'tag'
        run: grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml

  linux-wheels:
    name: ${{ matrix.wheel }} wheel for ${{ matrix.arch }}
    needs: version
    runs-on: ${{ matrix.os }}
    # Its glibc is old enough for every system that is still maintained.
    container: quay.io/pypa/manylinux_2_28_${{ matrix.arch }}
    timeout-minutes: 360
    strategy:
      matrix:
        include:
          - { wheel: server, arch: x86_64, os: ubuntu-24.04 }
          - { wheel: vulkan, arch: x86_64, os: ubuntu-24.04 }
          - { wheel: cuda, arch: x86_64, os: ubuntu-24.04 }
          - { wheel: server, arch: aarch64, os: ubuntu-24.04-arm }
          - { wheel: vulkan, arch: aarch64, os: ubuntu-24.04-arm }
    steps:
      - uses: actions/checkout@v4
      - name: Install the Vulkan toolchain
        if: matrix.wheel == 'vulkan'
        uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-root-path: /opt/micromamba
          environment-name: vulkan
          create-args: >-
            -c conda-forge shaderc=2026.2 glslang=16.2
            libvulkan-headers libvulkan-loader spirv-headers
      - name: Install the CUDA toolkit
        if: matrix.wheel == 'cuda'
        run: |
          dnf config-manager --add-repo \
            https://developer.download.nvidia.com/compute/cuda/repos/rhel8/x86_64/cuda-rhel8.repo
          dnf install -y cuda-{nvcc,cccl,cudart-devel,driver-devel,nvml-devel}-13-0 libcublas-devel-13-0
      - run: make wheels PYTHON=python3.11 ARGS=${{ matrix.wheel }}
        env:
          VULKAN_SDK: /opt/micromamba/envs/vulkan
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.arch }}-${{ matrix.wheel }}
          path: dist/

  macos-wheel:
    needs: version
    runs-on: macos-15
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make wheels
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-macos-server
          path: dist/

  test-wheels:
    name: test on ${{ matrix.container || matrix.os }}
    needs: [linux-wheels, macos-wheel]
    runs-on: ${{ matrix.os }}
    container: ${{ matrix.container }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-22.04, wheels: x86_64, extras: cuda or vulkan }
          - { os: ubuntu-22.04-arm, wheels: aarch64, extras: not cuda }
          - { os: ubuntu-24.04, wheels: x86_64, container: "debian:12" }
          - { os: macos-15, wheels: macos }
    steps:
      - uses: actions/checkout@v4
      - if: ${{ !matrix.container }}
        uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - if: runner.os == 'Linux'
        run: $(command -v sudo) sh -c 'apt-get update && apt-get install -y make python3-venv qemu-user'
      - uses: actions/download-artifact@v4
        with:
          pattern: wheel-${{ matrix.wheels }}-*
          path: dist
          merge-multiple: true
      - run: make test-wheels ARGS="--wheels dist"
      - if: matrix.extras
        uses: mamba-org/setup-micromamba@v2
      - if: matrix.extras
        run: make test-extras ARGS="--wheels dist -k '${{ matrix.extras }}'"

  images:
    name: ${{ matrix.target }} image
    needs: test-wheels
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      matrix:
        target: [cpu, vulkan, cuda]
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          pattern: wheel-x86_64-*
          path: dist
          merge-multiple: true
      - run: make image ARGS="$(printf -- '--build-context %s-wheel=dist ' server vulkan cuda)"
      - name: Get an answer from it
        run: |
          make .venv/installed-dev
          mkdir models
          PYTHONPATH=scripts .venv/bin/python -c \
            'import pathlib, tiny_model; tiny_model.write_tiny_model(pathlib.Path("models/tiny.gguf"))'
          docker run --detach --publish 127.0.0.1:8080:8080 --volume "$PWD/models:/models:ro" \
            --env LLAMA_API_KEY=smoke "llamasup:$TARGET" serve /models --host 0.0.0.0 --allow-cpu
          curl --fail-with-body --retry 30 --retry-all-errors --retry-delay 1 \
            --oauth2-bearer smoke --json '{"model": "tiny", "prompt": "Hello", "max_tokens": 4}' \
            http://127.0.0.1:8080/v1/completions
      - name: Check that its GPU backend lacks only a driver or a device
        if: matrix.target != 'cpu'
        run: |
          docker run "llamasup:$TARGET" doctor > report.txt || true
          grep -E "NVIDIA's driver .* is not installed|Vulkan finds no GPU" report.txt
      - run: docker save "llamasup:$TARGET" | zstd -o "$TARGET.tar.zst"
      - uses: actions/upload-artifact@v4
        with:
          name: image-${{ matrix.target }}
          path: ${{ matrix.target }}.tar.zst

  publish:
    if: github.ref_type == 'tag'
    needs: images
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    environment: release
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Push the images
        run: |
          echo "$GH_TOKEN" | docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin
          for target in cpu vulkan cuda; do
            docker load --input "dist/$target.tar.zst" && rm "dist/$target.tar.zst"
            for tag in "$target" "${GITHUB_REF_NAME#v}-$target"; do
              docker tag "llamasup:$target" "ghcr.io/${GH_REPO,,}:$tag"
              docker push "ghcr.io/${GH_REPO,,}:$tag"
            done
          done
      - name: Attach every wheel to the release
        run: gh release create "$GITHUB_REF_NAME" dist/*.whl --verify-tag --generate-notes

  pypi:
    needs: publish
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    environment: release
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: wheel-*
          path: dist
          merge-multiple: true
      - name: Leave out what is over PyPI's limit of 100 MiB
        run: find dist -size +100M -print -delete
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          skip-existing: true

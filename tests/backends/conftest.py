"""Builds that take too long for CI. Each is kept in the user's cache."""

import platform

import pytest

from other_servers import conda_prefix
from prerequisites import require

# The solver would pick a newer glslang, whose shaders this shaderc's optimizer refuses.
VULKAN_PACKAGES = (
    *("shaderc=2026.2", "glslang=16.2", "spirv-headers"),
    *("libvulkan-headers", "libvulkan-loader", "mesa-lavapipe"),
)


@pytest.fixture(scope="session")
def vulkan_sdk():
    """A folder for VULKAN_SDK, which holds lavapipe too."""
    require(platform.system() == "Linux", "Linux, for Vulkan")
    return conda_prefix("vulkan", *VULKAN_PACKAGES)


@pytest.fixture
def lavapipe(vulkan_sdk):
    """The variables that make lavapipe a server's only Vulkan device, and ask for it."""
    (driver,) = vulkan_sdk.glob("share/vulkan/icd.d/lvp_icd*.json")
    return {"VK_DRIVER_FILES": str(driver), "GGML_VK_VISIBLE_DEVICES": "0"}
